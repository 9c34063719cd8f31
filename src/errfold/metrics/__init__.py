"""What is computed: terms, the metric registry, the plan of a call, and finalization."""
