"""The three ways in. Each puts ops on a tape."""
