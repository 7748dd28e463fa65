"""From texts and conversations to tokens, in the same way for training and for prediction."""
