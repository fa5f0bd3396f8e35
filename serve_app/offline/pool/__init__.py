"""The engines that answer a job's rows, on Ray Data."""
