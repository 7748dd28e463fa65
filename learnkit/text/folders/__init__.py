"""What the folders of `save_pretrained` hold: adapters, their base, and the files of an earlier model."""
