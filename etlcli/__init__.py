"""ETL and feature engineering for recommender systems."""
