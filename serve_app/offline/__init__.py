"""`gptj batch`: answers a file of prompts and writes a file of results, with no server.

A row is one input, and a record is one line of output. Rows go to an engine in groups, called
bundles. The journal is the SQLite file from which an interrupted job resumes. Kept columns are
input columns that are copied to the output.
"""
