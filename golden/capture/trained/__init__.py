"""DeepSeek-V3 checkpoints that keep the outliers of small trained models, and bugs to plant in their runs."""
