"""The data folder can be deleted under a running proxy."""

import shutil

import pytest

from tests.support.histories import user
from tests.support.proxy import eventually


def delete_file(folder):
    (folder / "pleat.db").unlink()


@pytest.mark.parametrize("delete", [shutil.rmtree, delete_file])
async def test_later_rows_go_to_a_new_file_under_the_same_caller(start_proxy, delete):
    proxy = await start_proxy()
    await proxy.chat([user("Before.")])
    (before,) = proxy.rows()
    await proxy.chat([user("This leaves a journal file open.")])
    delete(proxy.settings.data_dir)
    ids = {(await proxy.chat([user(f"After {n}.")])).headers["x-pleat-call-id"] for n in range(10)}
    await proxy.stop()
    assert ids <= {row.id for row in proxy.rows()} and proxy.logged("was deleted")
    restarted = await start_proxy()
    await restarted.chat([user("Restarted.")])
    assert {row.caller for row in restarted.rows()} == {before.caller}


async def test_health_is_degraded_until_the_folder_can_be_made_again(start_proxy):
    proxy = await start_proxy()
    folder = proxy.settings.data_dir
    folder.rename(folder.with_name("moved"))
    folder.write_text("in the way")
    assert (await proxy.chat([user("Hello.")])).status == 200

    async def database_is(state):
        return (await proxy.health())["database"].startswith(state)

    await eventually(lambda: database_is("unavailable"))
    assert (await proxy.health())["status"] == "degraded"
    folder.unlink()
    await eventually(lambda: database_is("ok"))
    assert len(proxy.rows()) == 1
