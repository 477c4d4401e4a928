"""The protocol that devices and the coordinator share: channel, codec, messages and topics."""
