"""From single files to checked values and tensors."""
