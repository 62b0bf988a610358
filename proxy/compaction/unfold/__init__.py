"""Give folded text back: when the model asks for it, and when the newest turn shows that it is missed."""
