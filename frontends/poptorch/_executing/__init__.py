"""What a PoplarExecutor is made of: its session and device, the copies of its weights, its optimizer, its files."""
