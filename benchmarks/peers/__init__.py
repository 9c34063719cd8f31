"""The same metrics in other libraries, optimized as an expert in each library would."""
