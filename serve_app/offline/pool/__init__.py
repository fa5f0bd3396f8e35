"""The engines that answer a job's rows, in this process or in Ray Data's actors."""
