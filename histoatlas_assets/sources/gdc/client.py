"""An HTTP client with retries and resumable downloads. A file appears at its path only after it is verified."""

import gzip
import hashlib
import re
import shutil
import threading
import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

import httpx
from filelock import FileLock, Timeout
from tenacity import RetryCallState, Retrying, retry_if_exception

from histoatlas_assets.hashing import hash_file_samples
from histoatlas_assets.sources.gdc.remote import FetchError, RemoteFile, get_staging_path, read_receipt, write_receipt

ProgressCallback = Callable[[int], None]
"""Receives the number of bytes of a file that have been downloaded so far."""

INITIAL_BACKOFF_SECONDS = 1.0
_MAX_BACKOFF_SECONDS = 120.0
_MAX_ATTEMPTS = 8
_MAX_CONNECT_ATTEMPTS = 4
_MAX_CHECKSUM_ATTEMPTS = 3


class _TruncatedResponseError(Exception):
    pass


def _is_retryable(error: BaseException) -> bool:
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.status_code in (408, 429) or error.response.is_server_error
    is_permanent = isinstance(error, httpx.UnsupportedProtocol)
    return not is_permanent and isinstance(error, httpx.TransportError | _TruncatedResponseError)


def _compute_backoff_seconds(state: RetryCallState) -> float:
    error = state.outcome and state.outcome.exception()
    retry_after = error.response.headers.get("Retry-After", "") if isinstance(error, httpx.HTTPStatusError) else ""
    exponential_seconds = INITIAL_BACKOFF_SECONDS * 2.0 ** (state.attempt_number - 1)
    return min(max(float(retry_after) if retry_after.isdecimal() else 0, exponential_seconds), _MAX_BACKOFF_SECONDS)


def _should_stop_retrying(state: RetryCallState) -> bool:
    is_unreachable = isinstance(state.outcome and state.outcome.exception(), httpx.ConnectError | httpx.ConnectTimeout)
    return state.attempt_number >= (_MAX_CONNECT_ATTEMPTS if is_unreachable else _MAX_ATTEMPTS)


def is_intact(path: Path, remote: RemoteFile, checksum: bool = True) -> bool:
    """Verify the size and, with ``checksum``, the MD5. Without a published MD5, verify a gzip file's own CRC."""
    if remote.size_bytes not in (None, path.stat().st_size):
        return False
    if checksum and remote.md5:
        with path.open("rb") as file:
            return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest() == remote.md5
    if checksum and remote.url.endswith(".gz"):
        try:
            with gzip.open(path) as decompressed:
                return decompressed.seek(0, 2) > 0
        except gzip.BadGzipFile, EOFError, zlib.error:
            return False
    return True


class GdcClient(AbstractContextManager["GdcClient"]):
    """A thread-safe client for the GDC and the Xena hub."""

    def __init__(self) -> None:
        timeout = httpx.Timeout(120, connect=15)
        self._http = httpx.Client(follow_redirects=True, timeout=timeout, headers={"Accept-Encoding": "identity"})
        self._cancelled = threading.Event()

    def __exit__(self, *_: object) -> None:
        self._http.close()

    def cancel_downloads(self) -> None:
        """Stop the downloads in all threads. Partial files are kept, so that they can be resumed."""
        self._cancelled.set()

    def _wait_unless_cancelled(self, seconds: float) -> None:
        if self._cancelled.wait(seconds):
            raise FetchError("the download was stopped.")

    def _call_with_retries[T](self, url: str, send_request: Callable[[], T]) -> T:
        try:
            return Retrying(
                self._wait_unless_cancelled,
                _should_stop_retrying,
                _compute_backoff_seconds,
                retry_if_exception(_is_retryable),
                reraise=True,
            )(send_request)
        except httpx.HTTPStatusError as error:
            advice = "Try again later." if _is_retryable(error) else "The file may be withdrawn, or not open access."
            response = error.response
            raise FetchError(f"{url} returned {response.status_code} {response.reason_phrase}. {advice}") from error
        except (httpx.HTTPError, httpx.InvalidURL, _TruncatedResponseError) as error:
            raise FetchError(
                f"{url} could not be fetched ({str(error) or type(error).__name__}). "
                "Check the URL, the network and any proxy (HTTPS_PROXY), then try again."
            ) from error

    def post_json(self, url: str, query: dict[str, Any]) -> bytes:
        return self._call_with_retries(url, lambda: self._http.post(url, json=query).raise_for_status().content)

    def fetch_size_bytes(self, url: str) -> int | None:
        def request_size() -> int | None:
            with self._http.stream("GET", url, headers={"Range": "bytes=0-0"}) as response:
                header = "Content-Range" if response.raise_for_status().status_code == 206 else "Content-Length"
                size = response.headers.get(header, "").rpartition("/")[2]
                return int(size) if size.isdecimal() else None

        return self._call_with_retries(url, request_size)

    def download_file(
        self, remote: RemoteFile, path: Path, persist: bool, on_progress: ProgressCallback = lambda _: None
    ) -> Path:
        """Download and verify a file. Return ``path`` if ``persist`` is true, else the file's staging path."""
        staging_path = get_staging_path(path)
        self._wait_unless_cancelled(0)
        try:
            staging_path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(staging_path.with_name(".lock"), timeout=0):
                if not staging_path.exists():
                    self._fetch_verified(remote, staging_path.with_name(".part"), on_progress).replace(staging_path)
                if receipt := read_receipt(path):
                    write_receipt(path, replace(receipt, sampled_hash=hash_file_samples(staging_path)))
                if not persist:
                    return staging_path
                staging_path.replace(path)
            shutil.rmtree(staging_path.parent, ignore_errors=True)
        except Timeout as error:
            raise FetchError("another HistoAtlas command is downloading it. Wait for it to finish.") from error
        except OSError as error:
            raise FetchError(f"it cannot be written to {path.parent}: {error.strerror}.") from error
        return path

    def _fetch_verified(self, remote: RemoteFile, partial_path: Path, on_progress: ProgressCallback) -> Path:
        for _ in range(_MAX_CHECKSUM_ATTEMPTS):
            partial_path.touch()
            self._download_with_resume(remote, partial_path, on_progress)
            if is_intact(partial_path, remote):
                return partial_path
            partial_path.unlink()
        raise FetchError(
            f"{remote.url} failed the size or checksum verification {_MAX_CHECKSUM_ATTEMPTS} times. "
            "Try again later, or download a new manifest."
        )

    def _download_with_resume(self, remote: RemoteFile, partial_path: Path, on_progress: ProgressCallback) -> None:
        """Download the rest of a file. An interruption after progress does not count towards the retry limit."""
        max_size_bytes = partial_path.stat().st_size

        def try_download() -> bool:
            nonlocal max_size_bytes
            try:
                self._request_remaining_bytes(remote, partial_path, on_progress)
            except httpx.TransportError, _TruncatedResponseError:
                if partial_path.stat().st_size <= max_size_bytes:
                    raise
                max_size_bytes = partial_path.stat().st_size
                return False
            return True

        while not self._call_with_retries(remote.url, try_download):
            pass

    def _request_remaining_bytes(self, remote: RemoteFile, partial_path: Path, on_progress: ProgressCallback) -> None:
        received_bytes, size = partial_path.stat().st_size, remote.size_bytes
        if size is not None and received_bytes >= size:
            return
        headers = {"Range": f"bytes={received_bytes}-"} if received_bytes else {}
        with self._http.stream("GET", remote.url, headers=headers) as response:
            if response.status_code == 416:
                return
            is_resumed = response.raise_for_status().status_code == 206
            range_start = re.search(r"\d+", response.headers.get("Content-Range", ""))
            offset = min(int(range_start[0]), received_bytes) if range_start else received_bytes
            with partial_path.open("r+b") as file:
                file.truncate(file.seek(offset if is_resumed else 0))
                for chunk in response.iter_raw():
                    file.write(chunk)
                    on_progress(file.tell())
                    if size is not None and file.tell() > size:
                        return
                    self._wait_unless_cancelled(0)
        if size is not None and partial_path.stat().st_size < size:
            raise _TruncatedResponseError("the response ended early")
