"""The MQTT adapter. `message` and `broker` are importable without paho."""
