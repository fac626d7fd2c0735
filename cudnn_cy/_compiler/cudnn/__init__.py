"""Steps that run on cuDNN: how graphs are described, how an engine is chosen, and one lowering for each family."""
