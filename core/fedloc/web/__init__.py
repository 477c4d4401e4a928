"""The web server and the assets that the survey page and the console share."""
