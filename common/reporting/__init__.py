"""What people read: tables, plots and pictures."""
