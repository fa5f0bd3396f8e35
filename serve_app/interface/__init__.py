"""The methods that `LLM`, `Client` and their async forms share, written once over a transport."""
