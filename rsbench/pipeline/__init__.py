"""What every stage is made of, and how a command is planned and carried out."""
