"""What calls cost: their rows, the budgets and stops that bind them, events, metrics and transcripts."""
