from jaxev.cli import app

app(prog_name="jaxev")
