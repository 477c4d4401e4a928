"""What the system's WiFi tools print, live or captured in a file."""
