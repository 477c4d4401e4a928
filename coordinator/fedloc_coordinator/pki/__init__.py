"""Certificates, enrolment and the broker's configuration."""
