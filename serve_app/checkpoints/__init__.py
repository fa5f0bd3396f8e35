"""Finds checkpoints, and reads every layout of weights into one form.

That form is a series of parts (`model.weights.Part`): the embedding, each layer with its matrices
fused, and the final norm with the LM head. A source is what the user names: a path, a hub id, a
bucket or a URL. A stock GPT-J is a folder that transformers' own GPT-J class can load.
"""
