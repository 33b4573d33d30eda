"""A box office, with sign-up, booking, a job queue and an admin page.

It runs on SQLite and on Quorlite, and only DATABASE_URL differs. In this folder:

    pip install flask "../..[sqlalchemy]"
    export DATABASE_URL=quorlite://127.0.0.1:7401    # or sqlite:///box_office.db
    export SECRET_KEY=$(openssl rand -hex 16) ADMIN_PASSWORD=choose-one
    flask run &     # add a show at http://127.0.0.1:5000/admin, under any user name
    flask work      # issues tickets; start as many as you like
"""

import os
import secrets
import time
from typing import Any

import office
from flask import Flask, abort, redirect, render_template, request, session
from models import Base
from sqlalchemy import create_engine
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import sessionmaker
from werkzeug.security import check_password_hash, generate_password_hash

from quorlite.sqlalchemy import transactional

MOST_SEATS = 10
IDLE_SECONDS = 0.2


def create_app() -> Flask:
    engine = create_engine(os.environ["DATABASE_URL"])
    # The server and its workers may start together.
    transactional(Base.metadata.create_all)(engine)
    database = sessionmaker(engine, expire_on_commit=False)
    admin_password = os.environ["ADMIN_PASSWORD"].encode()
    app = Flask(__name__)
    app.config.update(SECRET_KEY=os.environ["SECRET_KEY"], DATABASE=database)

    @app.before_request
    def refuse_other_sites() -> None:
        if request.method == "POST" and request.origin not in (None, request.host_url[:-1]):
            abort(403)

    @app.get("/")
    def home() -> str:
        shows, bookings = office.shows_and_bookings(database, session.get("customer"))
        return render_template("home.html", shows=shows, bookings=bookings, most=MOST_SEATS)

    @app.post("/sign-up")
    def sign_up() -> Any:
        password_hash = generate_password_hash(request.form["password"])
        try:
            session["customer"] = office.sign_up(database, request.form["email"], password_hash)
        except IntegrityError:
            abort(409, "That address has signed up already.")
        return redirect("/", 303)

    @app.post("/sign-in")
    def sign_in() -> Any:
        customer = office.find_customer(database, request.form["email"])
        if not (customer and check_password_hash(customer.password_hash, request.form["password"])):
            abort(403, "The address or the password is wrong.")
        session["customer"] = customer.id
        return redirect("/", 303)

    @app.post("/book")
    def book() -> Any:
        customer = session.get("customer") or abort(403, "Sign up first.")
        if not office.book(
            database, customer, _number("show", 2**62), _number("seats", MOST_SEATS)
        ):
            abort(409, "There are not that many seats left.")
        return redirect("/", 303)

    @app.route("/admin", methods=["GET", "POST"])
    def admin() -> Any:
        given = request.authorization and request.authorization.password
        if not (given and secrets.compare_digest(given.encode(), admin_password)):
            return "Sign in.", 401, {"WWW-Authenticate": 'Basic realm="admin"'}
        if request.method == "GET":
            return render_template("admin.html", **office.report(database))
        office.add_show(database, request.form["title"], _number("seats", 1_000_000))
        return redirect("/admin", 303)

    @app.cli.command()
    def work() -> None:
        """Issue tickets, until Ctrl-C."""
        while True:
            if not office.do_next_job(database):
                time.sleep(IDLE_SECONDS)

    return app


def _number(field: str, most: int) -> int:
    number = request.form.get(field, 0, type=int)
    return number if 1 <= number <= most else abort(400, f"{field} must be from 1 to {most}.")
