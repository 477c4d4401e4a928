"""Classification of connection failures, and the error message for each."""

import ssl
from dataclasses import dataclass
from enum import Enum, auto

from paho.mqtt.reasoncodes import ReasonCode

from fedloc.mqtt.broker import Broker


class ConnectionFailure(Enum):
    UNREACHABLE = auto()
    CLOSED = auto()
    NOT_AUTHORIZED = auto()
    REJECTED = auto()
    """A CONNACK error that is unrelated to the credentials."""
    CLIENT_CERTIFICATE_REVOKED = auto()
    CLIENT_CERTIFICATE_EXPIRED = auto()
    BROKER_CERTIFICATE_EXPIRED = auto()
    TLS_ERROR = auto()


TLS_FAILURES = frozenset(
    {
        ConnectionFailure.CLIENT_CERTIFICATE_REVOKED,
        ConnectionFailure.CLIENT_CERTIFICATE_EXPIRED,
        ConnectionFailure.BROKER_CERTIFICATE_EXPIRED,
        ConnectionFailure.TLS_ERROR,
    }
)
_X509_V_ERR_CERT_HAS_EXPIRED = 10
_AUTHORIZATION_REASON_CODES = (0x86, 0x87)
"""Bad User Name or Password, and Not authorized (MQTT 5, 3.2.2.2). paho maps 3.1.1's to these."""
_FAILURES_BY_SSL_REASON = {
    "SSLV3_ALERT_CERTIFICATE_REVOKED": ConnectionFailure.CLIENT_CERTIFICATE_REVOKED,
    "SSLV3_ALERT_CERTIFICATE_EXPIRED": ConnectionFailure.CLIENT_CERTIFICATE_EXPIRED,
}
_CERTIFICATE_MESSAGES = {
    ConnectionFailure.CLIENT_CERTIFICATE_REVOKED: (
        "our certificate is revoked. To reconnect, enrol again."
    ),
    ConnectionFailure.CLIENT_CERTIFICATE_EXPIRED: (
        "our certificate has expired, by the broker's clock. Get a new one with "
        "'coordinator enroll NAME --renew', or 'coordinator init' for the coordinator's."
    ),
    ConnectionFailure.BROKER_CERTIFICATE_EXPIRED: (
        "its certificate has expired, by this machine's clock. "
        "Check the date here, or run 'coordinator init' again."
    ),
}
_REMEDIES = {
    ConnectionFailure.NOT_AUTHORIZED: "Check the user name and the password.",
    ConnectionFailure.TLS_ERROR: (
        "Check that this port uses TLS, and that its certificate is for this host and this fleet."
    ),
}


@dataclass(frozen=True)
class Diagnosis:
    failure: ConnectionFailure | None
    detail: str

    def format_message(self, broker: Broker) -> str:
        """Return the cause and the remedy, for the user."""
        if self.failure in _CERTIFICATE_MESSAGES:
            return f"Cannot use the broker {broker}: {_CERTIFICATE_MESSAGES[self.failure]}"
        if self.failure in _REMEDIES:
            return f"Cannot use the broker {broker}: {self.detail}. {_REMEDIES[self.failure]}"
        return (
            f"Cannot reach the broker {broker}: {self.detail}. "
            "Check that it is running, and the address."
        )


NO_FAILURE = Diagnosis(None, "no answer")
CONNECTION_CLOSED = Diagnosis(ConnectionFailure.CLOSED, "it closed the connection")


def diagnose_socket_error(error: OSError) -> Diagnosis:
    if isinstance(error, ssl.SSLEOFError | ssl.SSLZeroReturnError):
        return CONNECTION_CLOSED
    if not isinstance(error, ssl.SSLError):
        return Diagnosis(ConnectionFailure.UNREACHABLE, error.strerror or str(error))
    if getattr(error, "verify_code", None) == _X509_V_ERR_CERT_HAS_EXPIRED:
        return Diagnosis(ConnectionFailure.BROKER_CERTIFICATE_EXPIRED, str(error))
    failure = _FAILURES_BY_SSL_REASON.get(getattr(error, "reason", ""), ConnectionFailure.TLS_ERROR)
    return Diagnosis(failure, str(error))


def diagnose_connack(reason_code: ReasonCode) -> Diagnosis:
    detail = f"it rejected the connection ({reason_code})"
    if reason_code.value in _AUTHORIZATION_REASON_CODES:
        return Diagnosis(ConnectionFailure.NOT_AUTHORIZED, detail)
    return Diagnosis(ConnectionFailure.REJECTED, detail)
