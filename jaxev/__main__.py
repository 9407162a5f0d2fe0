from jaxev._cli.commands import app

app(prog_name="jaxev")
