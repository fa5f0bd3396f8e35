"""Other servers' request fields. Each is honoured or refused, unless it changes nothing."""
