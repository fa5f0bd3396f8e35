"""HTTP in, engine requests out. A dialect only translates; `Supervisor` does the rest."""
