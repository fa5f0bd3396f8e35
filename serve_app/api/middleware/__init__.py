"""What happens around every route. None of it knows a path: each call has its dialect."""
