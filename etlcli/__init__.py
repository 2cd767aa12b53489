"""ETL and feature engineering for recommender systems."""

__version__ = "0.1.0"
