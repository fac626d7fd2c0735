"""`cudnn-cy doctor --numerics`: the known faults and a random search, on this machine's GPU and cuDNN."""
