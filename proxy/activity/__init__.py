"""What an agent did: its steps, files, outcomes, to-do list, loops and skills."""
