"""What is known of each AP, and synthetic scans made from that."""
