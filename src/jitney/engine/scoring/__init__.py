"""From rows to teacher-forced batches."""
