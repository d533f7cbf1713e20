"""Other projects' interfaces, so that their scripts run after changing one import."""
