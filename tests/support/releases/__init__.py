"""Headers, wheels and installations of cuDNN: other releases, and damaged ones."""
