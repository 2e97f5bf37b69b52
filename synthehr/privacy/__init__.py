"""Privacy mechanisms: accounting, noisy and suppressed counts, and gradient clipping."""
