"""The class-based views of the admin: one module for each ModelAdmin in `model_admins`."""
