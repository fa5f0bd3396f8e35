"""The reference back end in plain torch, against which every faster back end is checked."""
