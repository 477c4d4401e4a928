"""Showing devices in Home Assistant, by MQTT discovery."""
