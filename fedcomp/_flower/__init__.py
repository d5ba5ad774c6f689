"""What the client and the server both need of Flower. The core never imports it."""
