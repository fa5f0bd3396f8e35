"""The request fields of other servers. Each is honoured or refused, unless it changes nothing."""
