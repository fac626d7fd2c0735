"""What a later release must keep: public names and stored samples."""
