"""What the host knows of the device's integers: enough to decide checks and to answer reads."""
