"""Assets that combine slides and tables into a cohort."""
