"""Where units of work run, and what they are likely to cost. It knows no particular stage."""
