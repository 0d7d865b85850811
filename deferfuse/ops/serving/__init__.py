"""The ops of a serving step."""
