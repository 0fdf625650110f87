"""The application: recipes, data, runs, comparisons and benchmarks. Only the command line imports it."""
