diagnose = None
