"""What happens around every route. Each call has its dialect, which shapes its errors."""
