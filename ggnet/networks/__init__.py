"""What a model is to the code that runs, trains, saves and exports it. `models` has the classes that users meet."""
