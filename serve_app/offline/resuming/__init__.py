"""The journal of an unfinished job, and the checks on whether the job may resume."""
