"""What users and libraries hold: meshes, ports and inboxes."""
